// The list of the server's models, and which of them is chosen.

import { isLoaded, listModels, seesImages } from "./api.js";
import { byId } from "./dom.js";
import { showConnection } from "./notices.js";

const POLL_MS = 1500;

export class ModelPicker {
  #select = byId("model");
  #models = [];
  #wanted = null;
  #timer = null;
  #onVision;

  constructor({ onChoice, onVision }) {
    this.#onVision = onVision;
    this.#select.onchange = () => {
      this.choose(this.#select.value);
      onChoice();
    };
  }

  /** The chosen model's entry in the list, once there is a list. */
  get model() {
    const models = this.#models;
    return models.find(({ id }) => id === this.#wanted) ?? models.find(isLoaded) ?? models[0];
  }

  get id() {
    return this.model?.id ?? this.#wanted;
  }

  choose(id) {
    this.#wanted = id;
    this.#show();
  }

  /** Fetches the list, and goes on trying while the server is loading or away. */
  async refresh() {
    try {
      this.#models = await listModels();
      this.#wanted = this.id; // The choice must not move when another client loads a model.
      showConnection(this.#models.length ? "" : "The server has no model that can chat.");
      await this.#show();
    } catch (error) {
      if (error.status === 401) {
        showConnection(error.message, { "Enter the key": () => this.refresh() });
      } else {
        showConnection(error.isLoading ? "The model is loading…" : error.message);
        clearTimeout(this.#timer);
        this.#timer = setTimeout(() => this.refresh(), POLL_MS);
      }
    }
  }

  async #show() {
    const { model } = this;
    this.#select.hidden = !model;
    if (!model) return;
    this.#select.replaceChildren(...this.#models.map((each) => new Option(label(each), each.id)));
    this.#select.value = model.id;
    const sees = await seesImages(model).catch(() => false);
    if (model.id === this.id) this.#onVision(sees);
  }
}

function label({ id, status }) {
  const state = status?.failed && status.value === "unloaded" ? "failed" : status?.value;
  return state ? `${id} (${state})` : id;
}
