"""int8 against fp32 and against its peers, with the accuracy beside each speed."""
