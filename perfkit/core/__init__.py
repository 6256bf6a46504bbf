"""The ideas that every other part uses: cases, variants, the result check and the results table."""
