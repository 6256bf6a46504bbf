"""What is particular to Ascend chips, apart from timing on them."""
