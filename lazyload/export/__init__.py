"""A source with another folder's config, or with an adapter merged in, as one layout."""
