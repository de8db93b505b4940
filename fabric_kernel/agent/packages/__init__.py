"""The package layers that cells see: making them, listing them and installing into them."""
