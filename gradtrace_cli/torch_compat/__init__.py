"""All use of private API and all knowledge of torch's insides, chosen by feature and not by version."""
