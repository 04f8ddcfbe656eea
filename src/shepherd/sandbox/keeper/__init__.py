"""All that runs in a zygote or in a keeper, the process that supervises one live run."""
