"""The notebooks and their data: copying them out of the package, and executing them to HTML.

`notebooks` and `data` here are links to the repository's folders, which is how they get into a wheel.
"""
