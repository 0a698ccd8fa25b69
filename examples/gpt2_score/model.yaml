models:
  gpt2:
    # A row of 1024 tokens takes 400 MB while it runs: the logits, and their log-softmax.
    max_rows: 4
