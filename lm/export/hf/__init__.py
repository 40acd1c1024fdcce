"""`export --hf`: a folder for Hugging Face's transformers, which needs no wordlm.

`deriving` generates Python source for one step of the network, and `starting` for its weight initialisation.
`modeling_wordlm` and `tokenization_wordlm` are copied into the folder. `tokenizing` builds the tokenizer, and `card`
writes the model card. `folder` puts all of them together and checks the result.
"""
