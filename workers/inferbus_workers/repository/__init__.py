"""What a Triton model repository says: its folders, configs, versions and ensembles."""
