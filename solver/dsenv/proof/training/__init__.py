"""Plan the training runs, with configs that fit a tiny model."""
