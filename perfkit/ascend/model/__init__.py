"""Plans of the vendor's tiling, and predicted times. Nothing here runs a kernel."""
