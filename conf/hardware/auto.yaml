# The first visible GPU, with the figures of the file here that describes it, if one does.
name: auto
