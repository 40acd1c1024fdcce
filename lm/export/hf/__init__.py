"""`export --hf`: a folder for Hugging Face's transformers, which needs no wordlm.

`deriving` writes the network's step as source, `modeling_wordlm` is the class around it that the folder gets,
`tokenizing` and `card` make its other files, and `folder` puts them together and checks them.
"""
