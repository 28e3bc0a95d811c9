"""From a URI to a store, and the records and layout of a workspace."""
