// Requests to `vendimia review`. Every URL is relative, so that the page works below a proxy's path.

import { SITTING } from "./state.js";

export const pictureUrl = (size, hash) => `pictures/${size}/${hash}`;

// Posts `body`, or gets if there is none. An error's `isFinal` says that the same request can never succeed.
export async function api(path, body, signal) {
  const headers = { "Content-Type": "application/json", "Vendimia-Sitting": SITTING };
  const options = { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) };
  let response, answer;
  try {
    response = await fetch(`api/${path}`, options);
    answer = await response.json();
  } catch {
    if (response?.status === 500) throw new Error("Vendimia met an error: see where `vendimia review` is running.");
    throw new Error("Vendimia does not answer: check that `vendimia review` is running at this address.");
  }
  if (response.ok) return answer;
  const message = answer?.error ?? answer?.detail?.[0]?.msg ?? `The request failed (${response.status}).`;
  throw Object.assign(new Error(message), { isFinal: response.status === 422 });
}
