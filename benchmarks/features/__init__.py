"""Every feature, through each way that users call it, beside its bare cost."""
