"""What the samples are: data sets, their transforms, and reading them under their own seeds."""
