"""What the models have done lately, and what that says about them."""
