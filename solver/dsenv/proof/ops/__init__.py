"""The proof's first part: compile DeepSpeed's ops, load them and run them."""
