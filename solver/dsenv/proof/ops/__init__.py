"""The smoke build: compile DeepSpeed's ops, load them and run them."""
