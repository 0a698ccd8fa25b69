"""Plain uvicorn sending each body back: what moving the bytes costs with no model at all."""

import os

import uvicorn


async def echo(scope, receive, send):
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    body = b"".join(chunk.get("body", b"") for chunk in chunks)
    headers = [(b"content-length", str(len(body)).encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


port = int(os.environ["PEER_PORT"])
uvicorn.run(echo, host="127.0.0.1", port=port, lifespan="off", log_level="warning")
