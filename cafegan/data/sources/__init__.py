"""Each source lists its photos for the shard writer."""
