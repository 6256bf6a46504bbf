"""Building a kernel once for each tiling, and keeping the builds."""
