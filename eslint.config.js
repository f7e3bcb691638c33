import css from "@eslint/css";
import js from "@eslint/js";
import html from "@html-eslint/eslint-plugin";
import { defineConfig } from "eslint/config";
import globals from "globals";

// Rules of layout; one that takes a <template> for a list's parent; one against `playsinline`, which iPhones need.
const unwanted = ["attrs-newline", "element-newline", "indent", "require-li-container", "use-baseline"];

export default defineConfig([
  {
    files: ["**/*.js"],
    extends: [js.configs.recommended],
    languageOptions: { globals: globals.browser },
    rules: { "max-len": ["error", 120] },
  },
  {
    files: ["**/*.css"],
    language: "css/css",
    extends: [css.configs.recommended],
    rules: { "css/use-baseline": ["error", { available: 2023, allowProperties: ["forced-color-adjust"] }] },
  },
  {
    files: ["**/*.html"],
    language: "html/html",
    plugins: { html },
    extends: ["html/recommended"],
    rules: Object.fromEntries(unwanted.map((name) => [`html/${name}`, "off"])),
  },
]);
