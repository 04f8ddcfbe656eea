"""All that runs in a keeper, the process that supervises one live run."""
