# submitit's Slurm launcher, which here puts a trial back in the queue when it runs out of time.
defaults: [submitit_slurm, _self_]
max_num_timeout: 20
