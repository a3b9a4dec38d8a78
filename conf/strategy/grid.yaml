# Every config that the constraints allow.
name: grid
