page_text: Nothing here yet.
replicas: 1
