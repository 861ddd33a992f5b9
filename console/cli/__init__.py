"""The command line. A quick command imports only what it needs: no Textual, asyncio or psycopg."""
