format_version: 3
job: null
overrides:
- seed=1,2
- model=small
- model.hidden_size=8
- model.batch_size=4
- model.bptt=6
- model.epochs=1
- ++trainer.enable_checkpointing=false
- ++trainer.logger=false
- threads=1
- data=text
- data.path='text'
sampler_seed: null
