"""Of the requests that could have succeeded in an incident, how many do? All on a fake clock."""
