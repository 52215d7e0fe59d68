// The server's routes. Their paths are relative, so that a proxy may put the page under a prefix.

import { askForKey, authorization } from "./key.js";

export class ApiError extends Error {
  /** A `status` of 0 means that no answer came. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get isLoading() {
    return this.status === 503 && /loading/i.test(this.message);
  }
}

/** The models that can chat. */
export async function listModels() {
  const { data } = await (await request("v1/models")).json();
  return data.filter((model) => model.architecture.output_modalities.includes("text"));
}

/** A router gives each of its models a status. A server of one model has that one loaded. */
export function isLoaded(model) {
  return !model?.status || model.status.value === "loaded";
}

export async function seesImages(model) {
  // To ask a router would load the model, even one that was loaded when the list came.
  if (model.status) return Boolean(model.architecture?.input_modalities?.includes("image"));
  return Boolean((await (await request("props")).json()).modalities?.vision);
}

/** Gives the chunks of the reply to a chat. */
export async function* streamChat(model, messages, signal) {
  const body = JSON.stringify({ model, messages, stream: true, timings_per_token: true });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  for await (const line of linesOf(response)) {
    const data = line.startsWith("data:") && line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    if (!data) continue;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(response.status, chunk.error.message);
    yield chunk;
  }
  throw new ApiError(0, "The connection was lost before the reply ended.");
}

/** A response that is good, after asking for the key as often as that takes. */
async function request(path, options = {}) {
  for (;;) {
    const headers = { "Content-Type": "application/json", ...authorization() };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new ApiError(0, "The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      const message = body?.error?.message ?? `The server answered ${response.status}.`;
      throw new ApiError(response.status, message);
    }
    if (!(await askForKey())) throw new ApiError(401, "This server needs a key.");
  }
}

/** The body's lines, up to its end or to a break in the connection. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    yield* lines;
  }
}
