"""From examples to a bundle. Start at job.py: it calls recipes.py for the network, then fitting.py for the head."""
