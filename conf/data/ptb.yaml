# Penn Treebank as prepared by Tomas Mikolov. It is installed with wordlm.
name: ptb
