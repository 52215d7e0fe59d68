// Turns a file into an image that is small enough to send with every turn, and to store.

const MAX_SIDE = 2048;
const MAX_UNCHANGED_BYTES = 1 << 20;
const JPEG_QUALITY = 0.9;

/** Gives {id, url}, with a data URL. It throws if the browser cannot decode the file. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const suits = ["image/png", "image/jpeg"].includes(file.type) && file.size <= MAX_UNCHANGED_BYTES;
  const url = suits && scale === 1 ? await dataUrlOf(file) : asJpeg(bitmap, scale);
  bitmap.close();
  return { id: crypto.getRandomValues(new Uint32Array(3)).join("-"), url };
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function asJpeg(bitmap, scale) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // What is transparent would come out black.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}
