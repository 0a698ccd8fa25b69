models:
  gpt2:
    # The logits of a row of 1024 tokens take 200 MB while it runs.
    max_rows: 16
