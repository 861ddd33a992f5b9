"""Slurm, through squeue, sinfo, scontrol and scancel."""
