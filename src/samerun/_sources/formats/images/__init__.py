"""Images, as a `format` of their own or with `tables`. `pixels` decodes them."""
