"""Reading, packing and installing Python distributions."""
