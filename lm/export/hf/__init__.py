"""`export --hf`: a folder for Hugging Face's transformers, which needs no wordlm.

`deriving` and `starting` write the network's step and its first values as source. The folder also gets the classes in
`modeling_wordlm` and `tokenization_wordlm`. `tokenizing` and `card` make its other files, and `folder` puts them
together and checks them.
"""
