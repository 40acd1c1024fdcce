# WikiText-2, by Stephen Merity et al. (CC BY-SA). Downloaded, unless data.path names a copy.
name: wikitext2
keep_blank_lines: true  # the published token counts include them
