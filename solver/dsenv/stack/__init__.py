"""The pure solver: a target and a request go in, a stack or a refusal comes out."""
