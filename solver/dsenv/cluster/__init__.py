"""Ask and test a cluster's nodes, through Slurm or ssh. The nodes need a shell, and no dsenv."""
