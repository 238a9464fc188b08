"""From logits to the plan: top-k, the sort by expert, and its tiles."""
