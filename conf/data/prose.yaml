# Raw text, such as a book or a folder of articles: give data.path=FILE_OR_FOLDER_OR_GLOB.
name: prose
tokenizer: words
