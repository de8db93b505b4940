"""Work on the IPython shell that holds the variables: a sandbox's kernel, or the extension's own shell."""
