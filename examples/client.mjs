// A streaming client for Node, using JSON frames. docs/protocol.md explains how to add resuming.
//
//   stoker serve HuggingFaceTB/SmolLM2-135M-Instruct --bind tcp://127.0.0.1:5555
//   npm install zeromq && node client.mjs tcp://127.0.0.1:5555 "Why is the sky blue?"

import { randomUUID } from "node:crypto";
import { Dealer } from "zeromq";

const [endpoint, question] = process.argv.slice(2);
const socket = new Dealer({ linger: 0 });
socket.connect(endpoint);

async function call(kind, content, uuid = randomUUID()) {
  await socket.send(JSON.stringify({ kind, uuid, content }));
  for (;;) {
    const reply = JSON.parse(await socket.receive());
    if (reply.kind === "return") return reply.content;
    if (reply.kind === "throw") throw new Error(`${reply.content.name}: ${reply.content.message}`);
  }
}

const streamId = randomUUID();
const request = { messages: [{ role: "user", content: question }], max_tokens: 200 };
await call("chatCompletionStreamInit", { request }, streamId);
for (let after = 0, done = false; !done; ) {
  const pulled = await call("nextChunk", { streamId, after });
  for (const chunk of pulled.chunks) process.stdout.write(chunk.choices[0].delta.content ?? "");
  after += pulled.chunks.length;
  done = pulled.done;
}
await call("closeStream", { streamId });
console.log();
