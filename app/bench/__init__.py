"""`ortserve bench`: a load generator, and an account of where the time went."""
