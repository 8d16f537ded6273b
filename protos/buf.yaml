version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Replies are named for what they are, such as TokenChunk, because callers handle them directly.
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use:
    - FILE
