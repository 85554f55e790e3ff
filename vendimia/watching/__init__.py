"""What happens to a model after it is registered: its answers, drift, and the runs that should renew it."""
