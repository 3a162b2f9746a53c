"""What is done with a saved run: acting, evaluating, exporting and starting anew from it."""
