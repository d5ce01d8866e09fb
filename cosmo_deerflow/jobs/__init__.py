"""Jobs, which take one run or several: keys, budgets, listing, adoption, the queue and its events."""
