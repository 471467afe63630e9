"""Images: `format` reads image files, `tables` combines them with tables, `pixels` decodes."""
