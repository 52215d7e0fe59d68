// Asks for the reply to a chat, and fills in that message as it comes.

import { streamChat } from "./api.js";

const RETRY_MS = 1000;

/** A reply counts as interrupted until it ends, since that is what a reload would make it. */
export function newReply() {
  return { role: "assistant", content: "", thought: "", ending: "interrupted" };
}

/** It never throws: a failure becomes the reply's `error`. */
export async function fillReply(reply, history, { model, signal, onChunk, onLoading }) {
  const messages = asRequested(history);
  for (;;) {
    try {
      let ending = null;
      for await (const { choices, timings } of streamChat(model ?? undefined, messages, signal)) {
        reply.content += choices[0]?.delta.content ?? "";
        reply.thought += choices[0]?.delta.reasoning_content ?? "";
        reply.timings = timings ?? reply.timings;
        ending ??= choices[0]?.finish_reason;
        onChunk();
      }
      return Object.assign(reply, { ending });
    } catch (error) {
      if (signal.aborted) return Object.assign(reply, { ending: "stopped" });
      if (!error.isLoading) return Object.assign(reply, { ending: null, error: error.message });
      onLoading();
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

/** Many templates need roles that alternate, so the messages around an empty reply become one. */
function asRequested(history) {
  const turns = [];
  for (const message of history.filter(({ role, content }) => role === "user" || content)) {
    const earlier = turns.at(-1)?.role === message.role && turns.pop();
    turns.push(earlier ? joined(earlier, message) : message);
  }
  return turns.map(({ role, content, thought, images = [] }) => {
    const kept = images.filter(({ url }) => url);
    const parts = kept.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return {
      role,
      content: parts.length ? [...parts, { type: "text", text: content }] : content,
      reasoning_content: thought || undefined,
    };
  });
}

function joined(first, second) {
  const content = `${first.content}\n\n${second.content}`;
  return { role: "user", content, images: [...first.images, ...second.images] };
}
